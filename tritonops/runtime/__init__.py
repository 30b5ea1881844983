"""What every operator stands on: registration, plans, launches and tuned configs."""
