"""The steps from which loaders are composed."""
