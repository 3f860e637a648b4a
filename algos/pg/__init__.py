"""Policy gradient: parameters, the policy, sampling and learning."""
