"""Transfer learning: parent-child training and vocabulary adaptation."""
