package verbs

import "syscall"

// Error is a failed call of libibverbs or librdmacm. errors.Is matches its Errno.
type Error struct {
	Op    string // the C function, such as "ibv_create_qp"
	Errno syscall.Errno
}

func (e *Error) Error() string { return e.Op + ": " + e.Errno.Error() }

// Unwrap returns the Errno.
func (e *Error) Unwrap() error { return e.Errno }
