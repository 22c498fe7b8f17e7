"""The route for factors of many levels, whose Hessian is too large to hold but nearly all zeros."""
