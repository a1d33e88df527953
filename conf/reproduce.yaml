# What gradbound-reproduce sweeps, unless the command line says otherwise.
experiment: [table_1, figure_1, figure_2, table_c2, draws, table_c1, label_balance, posterior_bound]
reading: [stated, matched]
