"""The bottom layer, which every other shares: errors, settings, stored records and the backend protocols."""
