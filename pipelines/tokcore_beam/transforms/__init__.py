"""PTransforms and DoFns. They only wire together functions of tokcore."""
