"""Training a network on several replicas, each a static program, with MXNet's calls."""

from dualopt.module.base import BatchEndParam
from dualopt.module.bucketing import BucketingModule
from dualopt.module.module import Module
from dualopt.module.monitor import Monitor

__all__ = ["BatchEndParam", "BucketingModule", "Module", "Monitor"]
