"""Every name that `import jaxrl_value as jv` offers."""
