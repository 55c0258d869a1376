"""Batched backends that reduce to matrix products: least squares, logistic models, naive Bayes.

batches          runs a solver over batches of members
design_matrix    shifts and rotates columns, and maps them to each member's features
linear_members   members that predict from a score for each class or output
gram_matrix      each member's weighted Gram matrix
least_squares    linear, ridge and lasso models from Gram matrices
lbfgs            L-BFGS on many problems at once
log_loss         the logistic and softmax losses
logistic_solver  optimizes every member to convergence
logistic         the logistic regression backends
gaussian_nb      Gaussian naive Bayes
discrete_nb      multinomial, complement and Bernoulli naive Bayes
"""

from bagwood.members.base.batched import BatchedMembers
from bagwood.members.linear.discrete_nb import (
    BatchedBernoulliNB,
    BatchedComplementNB,
    BatchedMultinomialNB,
)
from bagwood.members.linear.gaussian_nb import BatchedGaussianNB
from bagwood.members.linear.least_squares import (
    BatchedLasso,
    BatchedLinearRegression,
    BatchedRidge,
    BatchedRidgeClassifier,
)
from bagwood.members.linear.logistic import BatchedLogisticRegression, BatchedOneVsRestLogistic

BACKENDS: list[type[BatchedMembers]] = [
    BatchedLinearRegression,
    BatchedRidge,
    BatchedRidgeClassifier,
    BatchedLasso,
    BatchedLogisticRegression,
    BatchedOneVsRestLogistic,
    BatchedGaussianNB,
    BatchedMultinomialNB,
    BatchedComplementNB,
    BatchedBernoulliNB,
]
