"""The closed-form error of MRC, and the convergence bounds."""
