! What the two Fortran examples share: their start-up, which loads the emulator and matches the drivers to it by name.
module forests
  use, intrinsic :: iso_fortran_env, only: error_unit, real64
  use emulators
  implicit none
  private
  public :: start, pool_of, column_of, check

contains

  ! From the command's arguments. The first state is (cell, pool), and the forcing is (cell, input, year).
  subroutine start(forest, state, forcing)
    type(emulator), intent(inout) :: forest
    real(real64), allocatable, intent(out) :: state(:, :), forcing(:, :, :)
    character(*), parameter :: out_of_order = "The drivers must come cell by cell, each with the same years in order."
    character(4096) :: path
    character(64), allocatable :: names(:)
    real(real64), allocatable :: table(:, :)
    type(emulator_input) :: input
    type(emulator_output) :: output
    integer :: status, lines, years, i

    if (command_argument_count() < 2) call fail("Give two paths: emulator.weights and drivers.csv.")
    call get_command_argument(1, path)
    call forest%load(path, status)
    if (status < 0) call fail(trim(path) // ": " // emulator_message(status))
    if (forest%state_count() == 0) call check(EMULATOR_NO_STATE)
    call get_command_argument(2, path)
    call read_table(path, names, table)
    lines = size(table, 2)
    years = nint(table(2, lines) - table(2, 1)) + 1
    if (years < 1) call fail(out_of_order)
    if (any(nint(table(2, :) - table(2, 1)) /= [(mod(i, years), i = 0, lines - 1)])) call fail(out_of_order)

    allocate (state(lines / years, forest%state_count()))
    do i = 1, forest%state_count()
      output = forest%output(forest%state_output(i))
      state(:, i) = table(place("previous(" // output%name // ")"), ::years)
    end do
    allocate (forcing(lines / years, forest%forcing_count(), nint(table(2, 1)):nint(table(2, lines))))
    do i = 1, forest%forcing_count()
      input = forest%input(forest%forcing_input(i))
      forcing(:, i, :) = transpose(reshape(table(place(input%name), :), [years, lines / years]))
    end do

  contains

    integer function place(name)
      character(*), intent(in) :: name
      place = findloc(names == name, .true., 1)
      if (place == 0) call fail("The drivers lack " // name // ".")
    end function

  end subroutine

  ! A header of names, and then lines of a cell, a year and the drivers. The table is (name, line).
  subroutine read_table(path, names, table)
    character(*), intent(in) :: path
    character(*), allocatable, intent(out) :: names(:)
    real(real64), allocatable, intent(out) :: table(:, :)
    character(4096) :: header
    integer :: unit, lines, i
    open (newunit=unit, file=path, action="read", status="old")
    read (unit, "(a)") header
    allocate (names(1 + count([(header(i:i) == ",", i = 1, len_trim(header))])))
    do lines = 0, huge(lines) - 1
      read (unit, *, iostat=i)
      if (i /= 0) exit
    end do
    if (lines == 0) call fail("The drivers have no rows.")
    allocate (table(size(names), lines))
    rewind (unit)
    read (unit, *) names, table
    close (unit)
  end subroutine

  ! A column of the results. It is found by name and units, so that a retrained emulator may order them differently.
  integer function column_of(forest, name, units)
    type(emulator), intent(in) :: forest
    character(*), intent(in) :: name, units
    type(emulator_output) :: output
    output = forest%output(forest%find_output(name))
    if (output%units /= units) call fail("The emulator does not give " // name // " in " // units // ".")
    column_of = output%first_column
  end function

  ! A column of the state.
  integer function pool_of(forest, name)
    type(emulator), intent(in) :: forest
    character(*), intent(in) :: name
    pool_of = forest%find_state(name)
    if (pool_of == 0) call fail("The emulator's state has no " // name // ".")
  end function

  subroutine check(status)
    integer, intent(in) :: status
    if (status < 0) call fail(emulator_message(status))
  end subroutine

  subroutine fail(message)
    character(*), intent(in) :: message
    write (error_unit, "(a)") trim(message)
    stop 1
  end subroutine

end module
