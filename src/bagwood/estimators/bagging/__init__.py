"""Bagging over any learner."""
