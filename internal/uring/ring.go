// Package uring reads and writes through io_uring, one call at a time, from memory that the
// kernel has pinned. The kernel then copies as between its own buffers, which on some
// processors is several times quicker than its copy to and from user memory: see CopiesFaster.
package uring

import (
	"errors"
	"fmt"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Ring is an io_uring instance with one registered region. One goroutine may use it at a time.
type Ring struct {
	fd           int // -1 once closed
	memory       []byte
	rings, slots []byte // mappings

	submitTail, completeHead, completeTail *atomic.Uint32
	submission                             *submission
	completions                            *[completionSlots]completion
}

// New pins memory, which must lie outside the Go heap and outlive the Ring. It counts against
// the locked-memory limit even if it is pinned already.
func New(memory []byte) (_ *Ring, err error) {
	var p params
	fd, _, errno := unix.Syscall(unix.SYS_IO_URING_SETUP, submissionSlots, uintptr(unsafe.Pointer(&p)), 0)
	if errno != 0 {
		return nil, fmt.Errorf("io_uring_setup: %w", errno)
	}
	r := &Ring{fd: int(fd)}
	defer func() {
		if err != nil {
			err = errors.Join(err, r.Close())
		}
	}()
	if p.features&featureSingleMmap == 0 || p.submissions != submissionSlots || p.completions != completionSlots {
		return nil, fmt.Errorf("io_uring_setup: %w", unix.EOPNOTSUPP)
	}
	// The array of slot numbers is left as it starts, all zero: there is only that slot.
	ringBytes := max(p.sq.array+4*submissionSlots, p.cq.entries+completionSlots*uint32(unsafe.Sizeof(completion{})))
	if r.rings, err = r.mmap(offsetRings, int(ringBytes)); err != nil {
		return nil, err
	}
	if r.slots, err = r.mmap(offsetSubmissions, int(unsafe.Sizeof(submission{}))); err != nil {
		return nil, err
	}
	r.submitTail = at[atomic.Uint32](r.rings, p.sq.tail)
	r.completeHead, r.completeTail = at[atomic.Uint32](r.rings, p.cq.head), at[atomic.Uint32](r.rings, p.cq.tail)
	r.submission, r.completions = at[submission](r.slots, 0), at[[completionSlots]completion](r.rings, p.cq.entries)

	region := unix.Iovec{Base: unsafe.SliceData(memory)}
	region.SetLen(len(memory))
	if err := r.register(registerBuffers, &region, 1); err != nil {
		return nil, err
	}
	r.memory = memory
	return r, nil
}

func at[T any](mapping []byte, offset uint32) *T { return (*T)(unsafe.Pointer(&mapping[offset])) }

func (r *Ring) mmap(offset int64, bytes int) ([]byte, error) {
	mapping, err := unix.Mmap(r.fd, offset, bytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_POPULATE)
	if err != nil {
		return nil, fmt.Errorf("mapping an io_uring: %w", err)
	}
	return mapping, nil
}

func (r *Ring) register(operation uintptr, regions *unix.Iovec, count uintptr) error {
	for {
		_, _, errno := unix.Syscall6(unix.SYS_IO_URING_REGISTER, uintptr(r.fd), operation, uintptr(unsafe.Pointer(regions)), count, 0, 0)
		switch errno {
		case 0:
			return nil
		case unix.EINTR:
		default:
			return fmt.Errorf("io_uring_register: %w", errno)
		}
	}
}

// Holds reports whether p lies in the registered memory, as Read and Write require.
func (r *Ring) Holds(p []byte) bool {
	offset := address(p) - address(r.memory) // wraps round if p lies before it
	return len(p) <= len(r.memory) && offset <= uintptr(len(r.memory)-len(p))
}

func address(p []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(p))) }

// Read is read(2), except that it never waits. For a kind of file that cannot promise
// that, it fails with EOPNOTSUPP.
func (r *Ring) Read(fd int, p []byte) (int, unix.Errno) { return r.transfer(opReadFixed, fd, p) }

// Write is write(2), on the same terms as Read.
func (r *Ring) Write(fd int, p []byte) (int, unix.Errno) { return r.transfer(opWriteFixed, fd, p) }

// transfer bypasses the Go scheduler, since a request that may not wait completes in the call
// that submits it.
func (r *Ring) transfer(op uint8, fd int, p []byte) (int, unix.Errno) {
	*r.submission = submission{op: op, fd: int32(fd), address: uint64(address(p)), length: uint32(len(p)), ioFlags: unix.RWF_NOWAIT}
	r.submitTail.Add(1)
	head := r.completeHead.Load()
	for unsubmitted := uintptr(1); r.completeTail.Load() == head; {
		taken, _, errno := unix.RawSyscall6(unix.SYS_IO_URING_ENTER, uintptr(r.fd), unsubmitted, 1, enterGetEvents, 0, 0)
		switch {
		case errno == 0:
			unsubmitted -= taken
		case unsubmitted != 0:
			r.submitTail.Add(^uint32(0)) // withdrawn, or the next call would submit it
			return 0, errno
		}
		// Once it is submitted the buffer is the kernel's, so only its completion ends the wait.
	}
	result := r.completions[head%completionSlots].result
	r.completeHead.Store(head + 1)
	if result < 0 {
		return 0, unix.Errno(-result)
	}
	return int(result), 0
}

// Close unpins the memory and frees the ring. It may be repeated.
func (r *Ring) Close() error {
	if r.fd < 0 {
		return nil
	}
	var errs []error
	if r.memory != nil {
		// Closing would unpin it too, but only some time later.
		errs = append(errs, r.register(unregisterBuffers, nil, 0))
	}
	for _, mapping := range [][]byte{r.rings, r.slots} {
		if mapping != nil {
			errs = append(errs, unix.Munmap(mapping))
		}
	}
	errs = append(errs, unix.Close(r.fd))
	*r = Ring{fd: -1}
	return errors.Join(errs...)
}
