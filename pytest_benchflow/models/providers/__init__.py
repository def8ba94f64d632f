"""Where a model is served: the table of providers, their endpoints, credentials and prices."""
