"""On-policy distillation: the student acts, through tools, and a live teacher corrects the states it reaches."""
