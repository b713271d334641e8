"""One file for each thing that a user does, and the steps that they share."""
