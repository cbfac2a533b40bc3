! A land model's time loop. Each year, OpenMP threads step the carbon pools of their own blocks of cells, in place.
!
!   time_loop emulator.weights drivers.csv
program time_loop
  use, intrinsic :: iso_fortran_env, only: int32, real64
  use emulators
  use forests
  implicit none
  integer, parameter :: block_size = 8
  type(emulator) :: forest
  real(real64), allocatable :: state(:, :), forcing(:, :, :), mean(:, :), carbon(:)
  integer(int32), allocatable :: flags(:)
  integer :: status, worst, cells, year, first, last, npp, rh, vegetation, soil

  call start(forest, state, forcing)
  npp = column_of(forest, "NPP", "kgC/m2/yr")
  rh = column_of(forest, "Rh", "kgC/m2/yr")
  vegetation = pool_of(forest, "VegC")
  soil = pool_of(forest, "SoilC")
  cells = size(state, 1)
  allocate (mean(cells, forest%column_count()), flags(cells))
  ! The host's own account of each cell's carbon, which it keeps from the fluxes alone.
  allocate (carbon(cells), source=sum(state, 2))

  print "(a)", "year,VegC,SoilC,NPP,imbalance,flagged_cells"
  do year = lbound(forcing, 3), ubound(forcing, 3)
    worst = EMULATOR_OK
    !$omp parallel do private(last, status) reduction(min:worst)
    do first = 1, cells, block_size
      last = min(first + block_size - 1, cells)
      call forest%step(state(first:last, :), forcing(first:last, :, year), status, mean=mean(first:last, :), &
                       flags=flags(first:last))
      worst = min(worst, status)
    end do
    !$omp end parallel do
    call check(worst)
    carbon = carbon + mean(:, npp) - mean(:, rh)
    print "(i0, 5(',', g0))", year, sum(state(:, vegetation)) / cells, sum(state(:, soil)) / cells, &
      sum(mean(:, npp)) / cells, maxval(abs(sum(state, 2) - carbon)), count(flags /= EMULATOR_OK)
  end do
  call forest%free()
end program
