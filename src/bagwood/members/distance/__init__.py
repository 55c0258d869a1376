"""Batched backends for nearest neighbors and support vector machines.

feature_groups   groups of members that can share distances, and their sampled rows
neighbors        the k-NN backend
neighbor_search  exact neighbor search
svm              the SVM backend
svm_training     each member's dual problems, and the choice of kernel matrices to share
svm_solver       solves the dual problems
svm_kernel       evaluates kernel functions with matrix products
"""

from bagwood.members.base.batched import BatchedMembers
from bagwood.members.distance.neighbors import BatchedNeighbors
from bagwood.members.distance.svm import BatchedSVMs

BACKENDS: list[type[BatchedMembers]] = [BatchedNeighbors, BatchedSVMs]
