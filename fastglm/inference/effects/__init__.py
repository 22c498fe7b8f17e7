"""What each column of X does to the predictions, through whatever terms it enters."""
