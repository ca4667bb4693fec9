"""AutoFL (Preuveneers, 2023): model and hyperparameter search for a fleet."""
