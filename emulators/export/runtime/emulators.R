# Runs an exported emulator from R: physical values in, physical means and standard deviations out. It needs only base R
# and the runtime's shared library.
#
#   source("emulators.R")
#   model <- load_emulator("emulator.weights", "build/libemulators.so")
#   predict(model, data.frame(a = 0.2, b = 0.5))$mean
#
# Rows come as a data frame, a list or a matrix, or as a vector for one row. Columns are matched by name, or else taken
# in order. A category is its word in a data frame or list, and its code in a matrix. Results are lists of matrices,
# with each row's `flags`: 1 if an input is outside the training range, plus 2 if an input or result is not finite.

# The emulator has `name`, `fingerprint`, `differentiable` and `step_years`; the tables `inputs` and `outputs`; the
# names of its `columns`, `state` and `forcing`; each input's `categories`; and each of its `fields`' shape and cells.
load_emulator <- function(weights, library) {
  if (!file_test("-f", weights)) stop("There is no weights file ", weights, ".", call. = FALSE)
  model <- structure(new.env(), class = "emulator")
  model$routines <- .emulator_routines(normalizePath(library, mustWork = TRUE))
  bytes <- readBin(weights, "raw", file.size(weights))
  model$handle <- .emulator_c(model, "load", bytes, as.double(length(bytes)), handle = raw(8), status = 0L)$handle
  reg.finalizer(model, close.emulator)
  ask <- function(routine, ...) .emulator_c(model, routine, model$handle, ...)

  own <- ask("describe", texts = character(2), numbers = integer(5))
  model$name <- own$texts[1]
  model$fingerprint <- own$texts[2]
  model$histories <- own$numbers[3]
  model$step_years <- own$numbers[4]
  model$differentiable <- own$numbers[5] == 1
  listed <- function(routine, count, extras) {
    do.call(rbind, lapply(seq_len(count) - 1L, function(i) {
      own <- ask(routine, i, texts = character(2), range = double(2), numbers = integer(3))
      data.frame(name = own$texts[1], units = own$texts[2], lower = own$range[1], upper = own$range[2],
                 as.list(setNames(own$numbers, extras)), stringsAsFactors = FALSE)
    }))
  }
  inputs <- listed("input", own$numbers[1], c("categories", "forcing", "lagged"))
  outputs <- listed("output", own$numbers[2], c("columns", "rank", "state"))
  by_name <- function(table, chosen, each) lapply(setNames(seq_len(nrow(table)), table$name)[chosen], each)
  model$categories <- by_name(inputs, inputs$categories > 0, function(i) {
    ask("categories", i - 1L, texts = character(inputs$categories[i]))$texts
  })
  model$fields <- by_name(outputs, outputs$rank > 0, function(j) {
    ask("field", j - 1L, shape = integer(outputs$rank[j]), cells = integer(outputs$columns[j]))[c("shape", "cells")]
  })
  model$columns <- unlist(lapply(outputs$name, function(name) {
    if (is.null(model$fields[[name]])) name else paste0(name, "[", model$fields[[name]]$cells, "]")
  }))
  model$state <- outputs$name[order(outputs$state)][sort(outputs$state) > 0]
  model$forcing <- inputs$name[order(inputs$forcing)][sort(inputs$forcing) > 0]
  model$lagged <- inputs$name[inputs$lagged > 0]
  model$inputs <- inputs[1:4]
  model$outputs <- outputs[1:4]
  model
}

# Frees the weights now. Otherwise R's garbage collector does.
close.emulator <- function(con, ...) {
  if (.emulator_is_open(con)) .emulator_c(con, "free", con$handle)
  con$handle <- NULL
  invisible()
}

print.emulator <- function(x, ...) {
  cat("An emulator:", x$name, "\n\nInputs\n")
  print(x$inputs, row.names = FALSE)
  cat("\nOutputs\n")
  print(x$outputs, row.names = FALSE)
  invisible(x)
}

# Gives `mean`, `sd` and `input_flags`, which says which values are at fault. Without `sd`, a GP is many times quicker.
predict.emulator <- function(object, newdata, sd = TRUE, ...) {
  .emulator_call(object, "plain", list(x = newdata), c("mean", if (sd) "sd", "input_flags"))
}

# The Jacobian-vector product gives `dmean`, which is J dx, where J is the Jacobian of the `mean` at x.
emulator_jvp <- function(model, x, dx) .emulator_call(model, "tangent", list(x = x, dx = dx), c("mean", "dmean"))

# The vector-Jacobian product gives `dx`, which is J' dmean.
emulator_vjp <- function(model, x, dmean) .emulator_call(model, "adjoint", list(x = x, dmean = dmean), c("mean", "dx"))

# Gives the next `state`, beside what `predict` gives for all the step's outputs.
emulator_step <- function(model, state, forcing, sd = TRUE) {
  wanted <- c("state", "mean", if (sd) "sd", "input_flags")
  .emulator_call(model, "plain", list(state = state, x = forcing), wanted)
}

# The tangent linear step gives the next `state` and `dstate`, and `mean` and `dmean`.
emulator_step_tangent <- function(model, state, forcing, dstate, dforcing = NULL) {
  given <- c(list(state = state, x = forcing, dstate = dstate), if (!is.null(dforcing)) list(dx = dforcing))
  .emulator_call(model, "tangent", given, c("state", "dstate", "mean", "dmean"))
}

# The adjoint step takes the state from before the step, and gradients in the state after it and in its outputs. It
# gives `dstate`, the gradient in the state before it, and `dforcing`.
emulator_step_adjoint <- function(model, state, forcing, dstate, dmean = NULL) {
  given <- c(list(state = state, x = forcing, dstate = dstate), if (!is.null(dmean)) list(dmean = dmean))
  .emulator_call(model, "adjoint", given, c("dstate", dforcing = "dx", "mean"))
}

# Call this before each step. It gives the `forcing` with its lagged columns, and the `history` for the next call. With
# no history, all earlier steps are taken to have had this forcing.
emulator_fill_lags <- function(model, forcing, history = NULL) {
  .emulator_check(model)
  forcing <- .emulator_matrix(forcing, model$forcing, "forcing", model$categories, optional = model$lagged)
  first <- is.null(history)
  if (first) history <- matrix(0, nrow(forcing), model$histories)
  if (!is.matrix(history) || !is.double(history) || nrow(history) != nrow(forcing)) {
    stop("`history` must be what the last call gave, for the same rows.", call. = FALSE)
  }
  .emulator_c(model, "fill_lags", model$handle, nrow(forcing), c(ncol(forcing), ncol(history)), forcing = forcing,
              history = history, as.integer(first), status = 0L)[c("forcing", "history")]
}

# Loading a library a second time would unload it first, from under the emulators that use it.
.emulator_routines <- function(library) {
  loaded <- Find(function(dll) dll[["path"]] == library, getLoadedDLLs())
  names <- c("load", "free", "message", "describe", "input", "categories", "output", "field", "call", "fill_lags")
  dll <- if (is.null(loaded)) dyn.load(library) else loaded
  sapply(names, function(name) getNativeSymbolInfo(paste0("emulator_r_", name), dll)$address, simplify = FALSE)
}

# Calls a routine of emulators_r.c, and turns a negative status into an error of class `emulator_error`.
.emulator_c <- function(.model, .routine, ...) {
  result <- .C(.model$routines[[.routine]], ..., NAOK = TRUE)
  if (isTRUE(result[["status"]] < 0)) {
    text <- .emulator_c(.model, "message", result[["status"]], texts = "")$texts
    stop(errorCondition(text, status = result[["status"]], class = "emulator_error"))
  }
  if (!is.null(result[["texts"]])) Encoding(result[["texts"]]) <- "UTF-8"
  result
}

# R forgets a routine's address in a copy that is saved, or sent to another process. Such a copy's handle is no use.
.emulator_is_open <- function(model) {
  !is.null(model$handle) && tryCatch(is.list(.emulator_c(model, "message", 0L, "")), error = function(error) FALSE)
}

.emulator_check <- function(model) {
  if (!inherits(model, "emulator")) stop("`model` must be what load_emulator gave.", call. = FALSE)
  if (!.emulator_is_open(model)) {
    stop("This emulator is closed, or is a saved copy. Call load_emulator again.", call. = FALSE)
  }
}

.emulator_matrix <- function(rows, columns, what, categories = list(), optional = character()) {
  refuse <- function(...) stop("`", what, "` ", ..., ".", call. = FALSE)
  if (!is.list(rows) && !is.numeric(rows)) refuse("must be a data frame, a list or a matrix of numbers")
  if (!is.list(rows) && !is.matrix(rows)) rows <- t(c(rows))
  if (is.list(rows) && !is.data.frame(rows)) rows <- data.frame(rows, check.names = FALSE)
  if (is.null(colnames(rows))) {
    if (ncol(rows) != length(columns)) refuse("has no names, so it needs the columns ", toString(columns, 200))
    colnames(rows) <- columns
  }
  lacking <- setdiff(columns, c(colnames(rows), optional))
  if (length(lacking)) refuse("lacks ", toString(lacking, 200), ". It has ", toString(colnames(rows), 200))
  twice <- intersect(columns, colnames(rows)[duplicated(colnames(rows))])
  if (length(twice)) refuse("has ", toString(twice), " twice")
  values <- matrix(0, nrow(rows), length(columns), dimnames = list(NULL, columns))
  present <- intersect(columns, colnames(rows))
  if (is.matrix(rows)) {
    values[, present] <- rows[, present]
    return(values)
  }
  for (name in present) {
    column <- rows[[name]]
    if (!is.null(words <- categories[[name]])) {
      codes <- match(column, if (is.numeric(column)) suppressWarnings(as.numeric(words)) else words, incomparables = NA)
      unknown <- unique(column[is.na(codes) & !is.na(column)])
      if (length(unknown)) refuse("has ", toString(unknown, 200), " for ", name, ", which takes ", toString(words))
      column <- codes - 1
    }
    if (!is.numeric(column) && !is.logical(column)) refuse("must have numbers for ", name)
    values[, name] <- column
  }
  values
}

# Any of the runtime's calls. `given` and `wanted` name the arrays as emulators.h does; `wanted` may rename them.
.emulator_call <- function(model, pass, given, wanted) {
  .emulator_check(model)
  stepping <- "state" %in% names(given)
  if (stepping && !length(model$state)) {
    stop("This emulator has no state to step. Fit it with `state`, or call predict.", call. = FALSE)
  }
  x <- if (stepping) model$forcing else model$inputs$name
  columns <- list(x = x, dx = x, state = model$state, dstate = model$state, mean = model$columns,
                  dmean = model$columns, sd = model$columns, flags = "flags", input_flags = model$inputs$name)
  for (name in names(given)) {
    what <- if (stepping) sub("x", "forcing", name) else name
    given[[name]] <- .emulator_matrix(given[[name]], columns[[name]], what, if (name == "x") model$categories)
  }
  rows <- unique(vapply(given, nrow, 0L))
  if (length(rows) > 1) stop("The arguments have different numbers of rows: ", toString(rows), ".", call. = FALSE)
  for (name in setdiff(c(wanted, "flags"), names(given))) {
    zero <- if (endsWith(name, "flags")) 0L else 0
    given[[name]] <- matrix(zero, rows, length(columns[[name]]), dimnames = list(NULL, columns[[name]]))
  }
  widths <- ifelse(names(columns) %in% names(given), lengths(columns), -1L)
  arrays <- modifyList(lapply(columns, function(names) double()), given)
  first <- list(model, "call", model$handle, match(pass, c("plain", "tangent", "adjoint")) - 1L, rows, widths)
  result <- do.call(.emulator_c, c(first, arrays, status = 0L))
  if (result$status > 0) .emulator_warn(model, result)
  labels <- if (is.null(names(wanted))) wanted else ifelse(nzchar(names(wanted)), names(wanted), wanted)
  c(setNames(result[wanted], labels), list(flags = c(result$flags)))
}

.emulator_warn <- function(model, result) {
  named <- if (length(result$input_flags)) colnames(result$input_flags)[colSums(result$input_flags) > 0]
  text <- paste0(.emulator_c(model, "message", result$status, texts = "")$texts, " Rows: ", sum(result$flags > 0),
                 " of ", length(result$flags), ".", if (length(named)) paste0(" Inputs: ", toString(named, 200), "."))
  warning(warningCondition(text, status = result$status, class = "emulator_warning"))
}
