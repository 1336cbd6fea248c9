"""What comes before and after a run: its cost, a rehearsal, checks of the machines, and cleaning up."""
