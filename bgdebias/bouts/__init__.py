"""Temporal action detection for `bgdebias events`: bouts of behavior, and their time budgets."""
