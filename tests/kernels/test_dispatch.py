import jax
import jax.numpy as jnp

from combs_jax.kernels.dispatch import when_differentiated


def test_only_the_plain_function_is_differentiated_and_only_by_what_changes():
    function = when_differentiated(lambda x, w: -x * w, jnp.multiply)
    assert function(2.0, 3.0) == -6
    assert jax.grad(function, argnums=(0, 1))(2.0, 3.0) == (3, 2)
    # A tangent of zero for the constant would add inf * 0.
    assert jax.jvp(lambda x: function(x, 3.0), (jnp.inf,), (1.0,)) == (jnp.inf, 3)
