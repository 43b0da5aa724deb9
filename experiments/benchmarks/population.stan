// The model of tx.fit_population(tx.QLearner(), episodes) for two arms, centred or, as in hBayesDM, not.
data {
  int S;
  int N;
  array[S] int trials;
  array[N] int<lower=0, upper=1> choice;
  vector[N] reward;
  vector[2] prior_mean;
  vector[2] prior_scale;
  vector[2] prior_spread;
  int<lower=0, upper=1> centred;
}
parameters {
  vector[2] mu;
  vector<lower=0>[2] sigma;
  vector[S] z_rate;
  vector[S] z_beta;
}
transformed parameters {
  vector[S] learning_rate = inv_logit(centred ? z_rate : mu[1] + sigma[1] * z_rate);
  vector[S] inverse_temperature = 50 * inv_logit(centred ? z_beta : mu[2] + sigma[2] * z_beta);
}
model {
  mu ~ normal(prior_mean, prior_scale);
  sigma ~ normal(0, prior_spread);
  if (centred) {
    z_rate ~ normal(mu[1], sigma[1]);
    z_beta ~ normal(mu[2], sigma[2]);
  } else {
    z_rate ~ std_normal();
    z_beta ~ std_normal();
  }
  vector[N] logits;
  int n = 0;
  for (s in 1:S) {
    array[2] real q = {0.5, 0.5};
    real rate = learning_rate[s];
    real beta = inverse_temperature[s];
    for (t in 1:trials[s]) {
      n += 1;
      int arm = choice[n] + 1;
      logits[n] = beta * (q[2] - q[1]);
      q[arm] = fma(rate, reward[n] - q[arm], q[arm]);
    }
  }
  choice ~ bernoulli_logit(logits);
}
