"""The report: the verdict on a run's arms, and the page that shows it."""
