"""A request names a model, a task, its settings and some stages. These modules read, price and run one."""
