"""Drivers: clients for agents that stay running between prompts, one for each protocol."""
