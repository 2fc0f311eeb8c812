# What R's coxph reports for small simulated cohorts: heavily tied, weighted, stratified, with late
# entry, clusters and offsets.
#
# Usage: Rscript make_cox_fit_oracle.R OUTPUT_FILE [CASE_COUNT]
#
# Writes a JSON list. Each case has `inputs`, the arguments of survext.stats.fit_cox, and R's values.
# coxph rejects a weight of 0, so it gets the other rows, and its residuals are those rows'.
# Cases on which coxph gives a warning or an NA coefficient are skipped.

suppressPackageStartupMessages({
  library(survival)
  library(jsonlite)
})

# The bits of `seed` select the options, in an order that mixes them within the first few cases.
simulate_inputs <- function(seed, row_count) {
  set.seed(seed, kind = "Mersenne-Twister", sample.kind = "Rejection")
  has <- as.logical(intToBits((seed * 167) %% 256))
  x <- cbind(round(rnorm(row_count), 2), rbinom(row_count, 1, 0.4), round(rexp(row_count), 2))
  resolution <- if (has[1]) 3 else 1000
  duration <- ceiling(resolution * rexp(row_count, exp(x %*% c(0.5, -0.5, 0.2))))
  start <- if (has[2]) sample(0:resolution, row_count, TRUE)
  weights <- list(NULL, c(0, 1, 2, 3), c(0, 0.25, 1, 1.5, 7.125))[[seed %% 3 + 1]]
  list(x = x, event = rbinom(row_count, 1, 0.75), time = duration + if (has[2]) start else 0,
       ties_method = unbox(if (has[4]) "breslow" else "efron"),
       strata = if (has[5]) sample(3, row_count, TRUE), start = start,
       weight = if (length(weights)) sample(weights, row_count, TRUE),
       id = if (has[6]) sample(row_count %/% 2, row_count, TRUE),
       offset = if (has[3]) round(rnorm(row_count), 2))
}

replace_null <- function(values, default) if (is.null(values)) default else values

compute_values <- function(inputs) {
  data <- with(inputs, data.frame(
    x = x, event, time, start = replace_null(start, -1), stratum = replace_null(strata, 0),
    weight = replace_null(weight, 1), subject = replace_null(id, seq_along(time)),
    shift = replace_null(offset, 0)))
  data <- data[data$weight > 0, ]
  response <- if (is.null(inputs$start)) "Surv(time, event)" else "Surv(start, time, event)"
  other_terms <- c("strata(stratum)", if (!is.null(inputs$offset)) "offset(shift)")
  fit_model <- function(terms = c("x.1", "x.2", "x.3"), ...) {
    control <- coxph.control(eps = 1e-13, toler.chol = 1e-14, toler.inf = 1e-5, iter.max = 100)
    coxph(reformulate(c(terms, other_terms), response), data, weights = weight, id = subject,
          ties = inputs$ties_method, control = control, model = TRUE, x = TRUE, ...)
  }
  fit <- fit_model()
  stopifnot(!anyNA(coef(fit)))
  report <- summary(fit, conf.int = 0.9)
  get_residuals <- function(type) unname(residuals(fit, type = type, weighted = FALSE))
  transforms <- c("km", "rank", "identity", "log")
  ridge <- tryCatch(warning = function(w) NULL, {  # Null where R's penalized fit does not converge.
    ridge_fit <- fit_model("ridge(x.1, x.2, x.3, theta = 2, scale = FALSE)", robust = FALSE)
    list(penalty = unbox(2), coef = unname(coef(ridge_fit)), variance = ridge_fit$var,
         log_likelihood = unbox(ridge_fit$loglik[2]), df = unbox(ridge_fit$df))
  })
  list(inputs = inputs, coef = unname(coef(fit)), variance = replace_null(fit$naive.var, fit$var),
       robust_variance = fit_model(robust = TRUE)$var, log_likelihoods = fit$loglik,
       is_robust = unbox(report$used.robust), p_value = unname(report$coefficients[, "Pr(>|z|)"]),
       log_limits = unname(log(report$conf.int[, 3:4])),
       likelihood_ratio_test = unname(report$logtest), score_test = unname(report$sctest),
       wald_test = unname(c(fit$wald.test, report$waldtest[-1])),
       # With an offset, R evaluates this test at an offset of 0.
       robust_score_test = if (is.null(inputs$offset)) unname(report$robscore),
       residuals = sapply(c("martingale", "deviance", "score", "schoenfeld"), get_residuals),
       zph = sapply(transforms, function(name) unname(cox.zph(fit, name)$table), simplify = FALSE),
       ridge = ridge)
}

arguments <- commandArgs(trailingOnly = TRUE)
case_count <- if (length(arguments) > 1) as.integer(arguments[2]) else 12
cases <- lapply(seq_len(case_count), function(seed) {
  inputs <- simulate_inputs(seed, if (seed %% 11 == 0) 20 + 25 * seed else 20 + seed %% 30)
  tryCatch(compute_values(inputs), warning = function(w) NULL, error = function(e) NULL)
})
writeLines(toJSON(Filter(length, cases), digits = I(15), null = "null", na = "null"), arguments[1])
