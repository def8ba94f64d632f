"""What the backends of hosted sandbox services, Daytona and Modal, share.

Start at `provider`. A task that needs Docker itself is handed on to `engines`.
"""
