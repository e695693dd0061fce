"""What every model shares: the base estimator, folds, and the fitting of many candidates."""
