"""The types of node that a FlowGram document may have."""
