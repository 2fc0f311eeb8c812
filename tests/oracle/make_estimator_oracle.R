# Kaplan-Meier estimates and log-rank tests on small random data sets, from R's survival package.
#   Rscript make_estimator_oracle.R estimators/small_cases.json [case count]
#
# Each case has time, event, group, and optionally start, weight and strata, and
#   km        at each event time: time, n_risk, surv, se, limits {method: [lower, upper]} at 90%;
#             median [estimate, lower, upper]; quantiles at 0.25 and 0.75;
#             tau, restricted_mean, restricted_mean_se
#   log_rank  ignores weights: chisq and, without start, p, observed and expected. It is absent if
#             R gives no test. With start it is the score test of coxph(ties = "exact").
# NA and NaN are null.
library(survival)
arguments <- commandArgs(TRUE)
case_count <- if (length(arguments) > 1) as.integer(arguments[2]) else 36
set.seed(1)

fit_km <- function(y, weight) {
  fit_with <- function(method) survfit(y ~ 1, weights = weight, conf.type = method, conf.int = 0.9)
  fit <- fit_with("log")
  at_events <- summary(fit)
  tau <- runif(1, min(fit$time), 1.2 * max(fit$time))
  table <- unname(summary(fit, rmean = tau)$table)
  methods <- c("log", "log-log", "plain", "logit", "arcsin")
  limits <- sapply(methods, simplify = FALSE, function(method) {
    with(summary(fit_with(method)), list(I(lower), I(upper)))
  })
  list(
    time = I(at_events$time), n_risk = I(at_events$n.risk), surv = I(at_events$surv),
    se = I(at_events$std.err), limits = limits, median = table[7:9],
    quantiles = unname(quantile(fit, c(0.25, 0.75), conf.int = FALSE)),
    tau = tau, restricted_mean = table[5], restricted_mean_se = table[6]
  )
}

test_log_rank <- function(y, group, stratum) {
  if (ncol(y) == 3) {
    fit <- suppressWarnings(coxph(y ~ group + strata(stratum), ties = "exact", iter.max = 0))
    return(list(chisq = fit$score))
  }
  test <- survdiff(y ~ group + strata(stratum))
  total <- function(counts) I(rowSums(as.matrix(counts)))
  list(chisq = test$chisq, p = test$pvalue, observed = total(test$obs), expected = total(test$exp))
}

make_case <- function(index) {
  n <- sample(c(2, 4, 6, 8, 12, 20), 1)
  case <- list(time = sample(sample(c(3, 8, 1000), 1), n, TRUE))
  case$event <- c(1, rbinom(n - 1, 1, sample(c(0.5, 0.8, 1), 1)))
  case$group <- c("b", "a", sample(c("a", "b", "c"), n - 2, TRUE))
  if (index %% 2 == 0) case$start <- floor(case$time * runif(n) * rbinom(n, 1, 0.7))
  if (index %% 3 == 1) case$weight <- sample(4, n, TRUE)
  if (index %% 3 == 2) case$weight <- round(runif(n, 0.1, 3), 2) + 0.001
  if (index %% 4 < 2) case$strata <- sample(c("x", "y"), n, TRUE)
  y <- with(case, if (index %% 2 == 0) Surv(start, time, event) else Surv(time, event))
  case$km <- fit_km(y, if (is.null(case$weight)) rep(1, n) else case$weight)
  stratum <- if (is.null(case$strata)) rep("x", n) else case$strata
  case$log_rank <- tryCatch(test_log_rank(y, case$group, stratum), error = function(error) NULL)
  case
}

cases <- lapply(seq_len(case_count), make_case)
lines <- sapply(cases, jsonlite::toJSON, auto_unbox = TRUE, digits = I(12), na = "null")
writeLines(c("[", paste(lines, collapse = ",\n"), "]"), arguments[1])
