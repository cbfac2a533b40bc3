! Runs an exported emulator from Fortran: physical values in, physical means and standard deviations out.
!
! Nothing here prints or stops. `predict` allocates nothing, even for array sections, and any number of threads may
! call it at once. Positions count from 1. emulators.h says what each status means.
module emulators
  use, intrinsic :: iso_c_binding
  implicit none
  private
  public :: emulator_message

  integer, parameter, public :: EMULATOR_OK = 0, EMULATOR_OUTSIDE_RANGE = 1, EMULATOR_NOT_FINITE = 2, &
    EMULATOR_CANNOT_READ = -1, EMULATOR_NOT_WEIGHTS = -2, EMULATOR_OTHER_VERSION = -3, EMULATOR_DAMAGED = -4, &
    EMULATOR_NO_MEMORY = -5, EMULATOR_TOO_LARGE = -6, EMULATOR_NOT_LOADED = -7, EMULATOR_WRONG_SHAPE = -8, &
    EMULATOR_FAST_MATH = -9

  ! A value outside lower and upper flags its row.
  type, public :: emulator_input
    character(:), allocatable :: name, units
    real(c_double) :: lower = 0, upper = 0
  end type

  ! A field's shape is in Fortran's order, as netCDF gives it. `cells` is each column's place in an array of that shape.
  type, public :: emulator_output
    character(:), allocatable :: name, units
    real(c_double) :: lower = 0, upper = 0
    integer :: first_column = 0, last_column = -1
    integer, allocatable :: shape(:), cells(:)
  end type

  ! Copies share one loaded emulator, so free only one of them.
  type, public :: emulator
    private
    type(c_ptr) :: handle = c_null_ptr
  contains
    procedure :: load, load_bytes, free, limit_vectors
    procedure :: input_count, output_count, column_count, find_input, find_output, input, output
    procedure :: category_code
    procedure, private :: predict_rows64, predict_rows32, predict_row64, predict_row32
    generic :: predict => predict_rows64, predict_rows32, predict_row64, predict_row32
  end type

  type, bind(c) :: c_input
    type(c_ptr) :: name, units
    real(c_double) :: lower, upper
  end type

  type, bind(c) :: c_output
    type(c_ptr) :: name, units
    real(c_double) :: lower, upper
    integer(c_int32_t) :: first_column, columns, rank
    type(c_ptr) :: shape, cells
  end type

  ! An optional array that is absent has -1 rows.
  type, bind(c) :: c_array
    type(c_ptr) :: data = c_null_ptr
    integer(c_int64_t) :: rows = -1, columns = -1, row_step = 0, column_step = 0
  end type

  abstract interface
    pure integer(c_int) function c_count(model) bind(c)
      import
      type(c_ptr), value :: model
    end function
    type(c_ptr) function c_at(model, position) bind(c)
      import
      type(c_ptr), value :: model
      integer(c_int), value :: position
    end function
    pure integer(c_int) function c_find(model, name) bind(c)
      import
      type(c_ptr), value :: model
      character(kind=c_char), intent(in) :: name(*)
    end function
  end interface
  procedure(c_count), bind(c, name="emulator_input_count") :: c_input_count
  procedure(c_count), bind(c, name="emulator_output_count") :: c_output_count
  procedure(c_count), bind(c, name="emulator_column_count") :: c_column_count
  procedure(c_at), bind(c, name="emulator_input_at") :: c_input_at
  procedure(c_at), bind(c, name="emulator_output_at") :: c_output_at
  procedure(c_find), bind(c, name="emulator_find_input") :: c_find_input
  procedure(c_find), bind(c, name="emulator_find_output") :: c_find_output

  interface
    integer(c_int) function c_load(path, model) bind(c, name="emulator_load")
      import
      character(kind=c_char), intent(in) :: path(*)
      type(c_ptr), intent(out) :: model
    end function
    integer(c_int) function c_load_bytes(bytes, size, model) bind(c, name="emulator_load_bytes")
      import
      integer(c_int8_t), intent(in) :: bytes(*)
      integer(c_size_t), value :: size
      type(c_ptr), intent(out) :: model
    end function
    subroutine c_free(model) bind(c, name="emulator_free")
      import
      type(c_ptr), value :: model
    end subroutine
    integer(c_int) function c_limit_vectors(model, bits) bind(c, name="emulator_limit_vectors")
      import
      type(c_ptr), value :: model
      integer(c_int), value :: bits
    end function
    integer(c_int) function c_predict(model, real_size, x, mean, sd, flags) bind(c, name="emulator_predict_arrays")
      import
      type(c_ptr), value :: model, x, mean, sd, flags
      integer(c_int), value :: real_size
    end function
    pure integer(c_int) function c_category_code(model, position, category) bind(c, name="emulator_category_code")
      import
      type(c_ptr), value :: model
      integer(c_int), value :: position
      character(kind=c_char), intent(in) :: category(*)
    end function
    type(c_ptr) function c_message(status) bind(c, name="emulator_message")
      import
      integer(c_int), value :: status
    end function
    pure integer(c_size_t) function c_strlen(text) bind(c, name="strlen")
      import
      type(c_ptr), value :: text
    end function
  end interface

contains

  ! Frees whatever was loaded before. Trailing blanks are not part of the path.
  subroutine load(self, path, status)
    class(emulator), intent(inout) :: self
    character(*), intent(in) :: path
    integer, intent(out) :: status
    call self%free()
    status = c_load(trim(path) // c_null_char, self%handle)
  end subroutine

  ! From the file's contents, such as another rank has broadcast.
  subroutine load_bytes(self, bytes, status)
    class(emulator), intent(inout) :: self
    integer(c_int8_t), intent(in), contiguous :: bytes(:)
    integer, intent(out) :: status
    call self%free()
    status = c_load_bytes(bytes, size(bytes, kind=c_size_t), self%handle)
  end subroutine

  subroutine free(self)
    class(emulator), intent(inout) :: self
    call c_free(self%handle)
    self%handle = c_null_ptr
  end subroutine

  ! `used` is the widest that this CPU has within `bits`: 128, 256 or 512.
  subroutine limit_vectors(self, bits, used)
    class(emulator), intent(inout) :: self
    integer, intent(in) :: bits
    integer, intent(out) :: used
    used = c_limit_vectors(self%handle, int(bits, c_int))
  end subroutine

  ! Padded with blanks.
  recursive function emulator_message(status) result(message)
    integer, intent(in) :: status
    character(160) :: message
    character(:), allocatable :: text
    call copy_text(c_message(int(status, c_int)), text)
    message = text
  end function

  pure integer function input_count(self)
    class(emulator), intent(in) :: self
    input_count = c_input_count(self%handle)
  end function

  pure integer function output_count(self)
    class(emulator), intent(in) :: self
    output_count = c_output_count(self%handle)
  end function

  ! One for each scalar output, and one for each cell of a field.
  pure integer function column_count(self)
    class(emulator), intent(in) :: self
    column_count = c_column_count(self%handle)
  end function

  ! 0 where there is none of that name, as for find_output.
  pure integer function find_input(self, name)
    class(emulator), intent(in) :: self
    character(*), intent(in) :: name
    find_input = c_find_input(self%handle, trim(name) // c_null_char) + 1
  end function

  pure integer function find_output(self, name)
    class(emulator), intent(in) :: self
    character(*), intent(in) :: name
    find_output = c_find_output(self%handle, trim(name) // c_null_char) + 1
  end function

  ! The value to give an input for one of its categories, or -1 if it has none of that name. Codes start at 0.
  pure integer function category_code(self, position, category)
    class(emulator), intent(in) :: self
    integer, intent(in) :: position
    character(*), intent(in) :: category
    category_code = c_category_code(self%handle, int(position - 1, c_int), trim(category) // c_null_char)
  end function

  ! The name is empty where there is no such position, as for `output`.
  recursive type(emulator_input) function input(self, position) result(found)
    class(emulator), intent(in) :: self
    integer, intent(in) :: position
    type(c_input), pointer :: own
    found%name = ""
    found%units = ""
    if (position < 1 .or. position > self%input_count()) return
    call c_f_pointer(c_input_at(self%handle, int(position - 1, c_int)), own)
    call copy_text(own%name, found%name)
    call copy_text(own%units, found%units)
    found%lower = own%lower
    found%upper = own%upper
  end function

  recursive type(emulator_output) function output(self, position) result(found)
    class(emulator), intent(in) :: self
    integer, intent(in) :: position
    type(c_output), pointer :: own
    integer(c_int32_t), pointer :: values(:)
    found%name = ""
    found%units = ""
    allocate (found%shape(0), found%cells(0))
    if (position < 1 .or. position > self%output_count()) return
    call c_f_pointer(c_output_at(self%handle, int(position - 1, c_int)), own)
    call copy_text(own%name, found%name)
    call copy_text(own%units, found%units)
    found%lower = own%lower
    found%upper = own%upper
    found%first_column = own%first_column + 1
    found%last_column = own%first_column + own%columns
    call c_f_pointer(own%shape, values, [own%rank])
    found%shape = values(own%rank:1:-1)
    call c_f_pointer(own%cells, values, [own%columns])
    found%cells = values + 1
  end function

  recursive subroutine copy_text(address, text)
    type(c_ptr), intent(in) :: address
    character(:), allocatable, intent(out) :: text
    character(kind=c_char), pointer :: letters(:)
    call c_f_pointer(address, letters, [c_strlen(address)])
    allocate (character(size(letters)) :: text)
    text(:) = transfer(letters, text)
  end subroutine

  ! x is (rows, inputs), and mean and sd are (rows, columns). With `transposed`, all three have their rows last.
  recursive subroutine predict_rows64(self, x, mean, sd, status, flags, transposed)
    class(emulator), intent(in) :: self
    real(c_double), intent(in), target :: x(:, :)
    real(c_double), intent(inout), target :: mean(:, :)
    real(c_double), intent(inout), target, optional :: sd(:, :)
    integer, intent(out) :: status
    integer(c_int), intent(inout), target, optional :: flags(:)
    logical, intent(in), optional :: transposed
    status = predicted(self, 8, view_rows64(x), view_rows64(mean), view_rows64(sd), view_flags(flags), transposed)
  end subroutine

  recursive subroutine predict_rows32(self, x, mean, sd, status, flags, transposed)
    class(emulator), intent(in) :: self
    real(c_float), intent(in), target :: x(:, :)
    real(c_float), intent(inout), target :: mean(:, :)
    real(c_float), intent(inout), target, optional :: sd(:, :)
    integer, intent(out) :: status
    integer(c_int), intent(inout), target, optional :: flags(:)
    logical, intent(in), optional :: transposed
    status = predicted(self, 4, view_rows32(x), view_rows32(mean), view_rows32(sd), view_flags(flags), transposed)
  end subroutine

  recursive subroutine predict_row64(self, x, mean, sd, status)
    class(emulator), intent(in) :: self
    real(c_double), intent(in), target :: x(:)
    real(c_double), intent(inout), target :: mean(:)
    real(c_double), intent(inout), target, optional :: sd(:)
    integer, intent(out) :: status
    status = predicted(self, 8, view_row64(x), view_row64(mean), view_row64(sd), c_array(), .true.)
  end subroutine

  recursive subroutine predict_row32(self, x, mean, sd, status)
    class(emulator), intent(in) :: self
    real(c_float), intent(in), target :: x(:)
    real(c_float), intent(inout), target :: mean(:)
    real(c_float), intent(inout), target, optional :: sd(:)
    integer, intent(out) :: status
    status = predicted(self, 4, view_row32(x), view_row32(mean), view_row32(sd), c_array(), .true.)
  end subroutine

  recursive integer function predicted(self, real_size, x, mean, sd, flags, transposed) result(status)
    class(emulator), intent(in) :: self
    integer, intent(in) :: real_size
    type(c_array), intent(in) :: x, mean, sd, flags
    logical, intent(in), optional :: transposed
    type(c_array), target :: arrays(4)
    type(c_ptr) :: at(4)
    integer :: i
    arrays(1) = turned(x, transposed)
    arrays(2) = turned(mean, transposed)
    arrays(3) = turned(sd, transposed)
    arrays(4) = flags
    do i = 1, 4
      at(i) = c_null_ptr
      if (arrays(i)%rows >= 0) at(i) = c_loc(arrays(i))
    end do
    status = c_predict(self%handle, int(real_size, c_int), at(1), at(2), at(3), at(4))
  end function

  recursive type(c_array) function turned(view, transposed)
    type(c_array), intent(in) :: view
    logical, intent(in), optional :: transposed
    turned = view
    if (.not. present(transposed)) return
    if (transposed) turned = c_array(view%data, view%columns, view%rows, view%column_step, view%row_step)
  end function

  ! The views describe an array where it lies, from the addresses of its first element and that one's neighbours.
  recursive type(c_array) function view_rows64(a) result(view)
    real(c_double), intent(in), target, optional :: a(:, :)
    view = c_array()
    if (present(a)) view = c_array(c_null_ptr, size(a, 1), size(a, 2))
    if (min(view%rows, view%columns) < 1) return
    call locate(view, c_loc(a(1, 1)), c_loc(a(min(2, size(a, 1)), 1)), c_loc(a(1, min(2, size(a, 2)))))
  end function

  recursive type(c_array) function view_rows32(a) result(view)
    real(c_float), intent(in), target, optional :: a(:, :)
    view = c_array()
    if (present(a)) view = c_array(c_null_ptr, size(a, 1), size(a, 2))
    if (min(view%rows, view%columns) < 1) return
    call locate(view, c_loc(a(1, 1)), c_loc(a(min(2, size(a, 1)), 1)), c_loc(a(1, min(2, size(a, 2)))))
  end function

  recursive type(c_array) function view_row64(a) result(view)
    real(c_double), intent(in), target, optional :: a(:)
    view = c_array()
    if (present(a)) view = c_array(c_null_ptr, size(a), 1)
    if (view%rows > 0) call locate(view, c_loc(a(1)), c_loc(a(min(2, size(a)))), c_loc(a(1)))
  end function

  recursive type(c_array) function view_row32(a) result(view)
    real(c_float), intent(in), target, optional :: a(:)
    view = c_array()
    if (present(a)) view = c_array(c_null_ptr, size(a), 1)
    if (view%rows > 0) call locate(view, c_loc(a(1)), c_loc(a(min(2, size(a)))), c_loc(a(1)))
  end function

  recursive type(c_array) function view_flags(a) result(view)
    integer(c_int), intent(in), target, optional :: a(:)
    view = c_array()
    if (present(a)) view = c_array(c_null_ptr, size(a), 1)
    if (view%rows > 0) call locate(view, c_loc(a(1)), c_loc(a(min(2, size(a)))), c_loc(a(1)))
  end function

  recursive subroutine locate(view, first, next_row, next_column)
    type(c_array), intent(inout) :: view
    type(c_ptr), intent(in) :: first, next_row, next_column
    view%data = first
    view%row_step = transfer(next_row, 0_c_intptr_t) - transfer(first, 0_c_intptr_t)
    view%column_step = transfer(next_column, 0_c_intptr_t) - transfer(first, 0_c_intptr_t)
  end subroutine

end module
