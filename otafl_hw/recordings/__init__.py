"""SigMF recordings of what went on air, and their replay."""
