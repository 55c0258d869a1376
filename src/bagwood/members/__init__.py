"""Fit the members of a bagged model and predict with them, in batches where possible.

A member is one fitted copy of the learner. A backend is a way of fitting and storing members.

base      the interfaces, and the individual backend, which fits any learner one member at a time
linear    batched backends for learners that reduce to matrix products
distance  batched backends for nearest neighbors and support vector machines
dispatch  selects a backend for each member
"""
