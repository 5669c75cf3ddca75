"""A trace into rows with roles, its requests and steps, and what each framework's names mean."""
