"""What an optimizer meets and does: curvature, effective steps, norms."""
