"""The controller, which synchronises a lab's radio nodes and offers them as one `Air`."""
