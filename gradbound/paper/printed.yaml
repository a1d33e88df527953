# The values printed in Gat, Adi, Schwing and Hazan (arXiv 2210.06143), with their printed digits.
# Only comparison.py reads this file.
table_1:
  mnist: {alquier: 3.36 ± 5e-4, germain: 1.86 ± 4e-3, dziugaite_roy: 0.41 ± 3e-4, theorem_3_6: 0.04 ± 5e-4}
  cifar10: {alquier: 4.81 ± 1e-2, germain: 8.37 ± 9e-2, theorem_3_6: 0.05 ± 4e-3}
table_c1:
  cifar10:
    resnet18: {test_loss: 0.722 ± 0.01, train_loss: 0.541 ± 0.06, complexity: 0.185 ± 0.006}
    resnet18_noskip: {test_loss: 0.631 ± 0.02, train_loss: 0.478 ± 0.05, complexity: 0.179 ± 0.009}
    resnet18_nobn: {test_loss: 0.603 ± 0.05, train_loss: 0.564 ± 0.08, complexity: 0.172 ± 0.007}
    resnet18_noskip_nobn: {test_loss: 2.302 ± 0.01, train_loss: 2.31 ± 0.02, complexity: 0.01 ± 0.0004}
table_c2:
  mnist:
    1: {mean_grad_norm: "0.00224", max_grad_norm: "0.00267"}
    2: {mean_grad_norm: "0.00088", max_grad_norm: "0.0012"}
    3: {mean_grad_norm: "0.00036", max_grad_norm: "0.00056"}
  cifar10:
    1: {mean_grad_norm: "0.0258", max_grad_norm: "0.0314"}
    2: {mean_grad_norm: "0.011", max_grad_norm: "0.015"}
    3: {mean_grad_norm: "0.0049", max_grad_norm: "0.008"}
label_balance: {largest_std: "0.022", mean: "4.605"}
figure_1:
  loss_at_most: {value: "2", up_to: 0.1}
  loss_about: {value: "1", up_to: 0.01}

# The best 0-1 risk bound that others have published for the data of each of our certificate
# experiments and the same use of it, with any network. † marks a figure known at second hand.
best_published:
  certify_mnist_mlp: &mnist_no_data {value: "0.116", source: "Lotfi et al. 2022, at 0.95"}
  certify_mnist_convnet: *mnist_no_data
  certify_mnist_binary: {value: "0.161", source: Dziugaite and Roy 2017}
  certify_mnist_learnt: &mnist_learnt {value: "0.012", source: "Viallard's thesis, one drawn net"}
  certify_mnist_pixels: *mnist_learnt
  certify_mnist_scattering: *mnist_no_data
  certify_mnist_checkpoint: {value: "0.0178", source: "Bazinet et al. 2026, at 0.99"}
  certify_cifar10_convnet: &cifar10_no_data {value: "0.582", source: "Lotfi et al. 2022, at 0.95"}
  certify_cifar10_scattering: *cifar10_no_data
  certify_cifar10_pretrained: &cifar10_pretrained {value: "0.086", source: "Akinwande et al. 2024†, with CLIP"}
  certify_cifar10_zero_shot: *cifar10_pretrained
  certify_cifar10_learnt: &cifar10_learnt {value: "0.0902", source: "Bazinet et al. 2026, a test-set bound, at 0.99"}
  certify_cifar10_network: *cifar10_learnt
  certify_cifar10_pixels: *cifar10_learnt
