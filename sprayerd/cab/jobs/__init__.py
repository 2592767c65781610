"""Fields, products and jobs in the service process, and their HTTP routes."""
