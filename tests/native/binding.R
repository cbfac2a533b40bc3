# Makes every call of the R binding on a folder's tables. It prints lines of NAME=TEXT, as Binding.java does.
arguments <- commandArgs(TRUE)
source(arguments[1])
setwd(arguments[3])
options(warn = 2)
read <- function(name) rev(read.csv(paste0(name, ".csv"), check.names = FALSE)) # Only the names can match these.
load <- function(name) load_emulator(paste0(name, ".weights"), arguments[2])
show <- function(name, value) {
  cat(name, "=", toString(if (is.double(value)) sprintf("%.17g", t(value)) else t(value)), "\n", sep = "")
}
fails <- function(name, call) {
  show(name, tryCatch(call, condition = function(fault) paste0(class(fault)[1], ": ", conditionMessage(fault))))
}

maps <- load("maps")
pools <- load("pools")
schemes <- load("schemes")
x <- read("x")
show("fingerprint", maps$fingerprint)
show("inputs", schemes$inputs$name)
show("units", maps$outputs$units[maps$outputs$name == "heat"])
result <- predict(maps, x)
map <- array(0, maps$fields$heat$shape)
map[maps$fields$heat$cells] <- result$mean[1, startsWith(maps$columns, "heat[")]
show("map", c(map))
show("mean", result$mean)
show("sd", result$sd)
show("jvp", emulator_jvp(maps, x, read("dx"))$dmean)
show("vjp", emulator_vjp(maps, as.matrix(x), unname(as.matrix(rev(read("dmean")))))$dx)
flagged <- suppressWarnings(predict(maps, read("bad"), sd = FALSE))
show("flags", flagged$flags)
show("input_flags", flagged$input_flags)
show("no_rows", nrow(predict(maps, x[0, ])$mean))
row <- setNames(list(0.5, factor("jarvis"), 0.2), schemes$inputs$name)
show("category", predict(schemes, row)$mean)

state <- read("state")
forcing <- read("forcing")
adjoint <- emulator_step_adjoint(pools, state, forcing, read("dstate"), read("dfluxes"))
show("adjoint_dforcing", adjoint$dforcing)
show("adjoint_dstate", adjoint$dstate)
tangent <- emulator_step_tangent(pools, state, forcing, read("dstate"), read("dforcing"))
show("tangent_dmean", tangent$dmean)
show("tangent_dstate", tangent$dstate)
show("tangent_state", tangent$state)
show("step_sd", emulator_step(pools, state, forcing)$sd)
filled <- NULL
for (rain in asplit(rev(read("rain")), 1)) {
  filled <- emulator_fill_lags(pools, list(rain = c(rain), fertility = forcing$fertility), filled$history)
  state <- suppressWarnings(emulator_step(pools, state, filled$forcing, sd = FALSE))$state
}
show("rollout", state)
show("lagged", pools$lagged)

fails("damaged", load("damaged"))
fails("missing", load("missing"))
fails("shape", predict(maps, c(1, 2)))
fails("rows", emulator_jvp(maps, x, read("bad")))
fails("name", predict(maps, x[-1]))
fails("word", predict(schemes, modifyList(row, list(scheme = "eller"))))
fails("no_state", emulator_step(maps, x, x))
fails("trees", emulator_jvp(schemes, row, c(1, 0, 0)))
fails("text", predict(maps, transform(x, a = factor(a))))
fails("warning", predict(maps, read("bad")))
fails("copy", predict(unserialize(serialize(maps, NULL)), x))
rm(pools)
invisible(gc())
show("one_row", predict(maps, unlist(x[1, ]))$mean)
show("printed", capture.output(maps)[1])
close(maps)
close(maps)
fails("closed", predict(maps, x))
