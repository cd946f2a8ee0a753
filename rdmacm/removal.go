package rdmacm

// #include <rdma/rdma_cma.h>
import "C"

import (
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"ipoibd/internal/deadline"
)

// librdmacm opens a verbs context of its own on every device that an ID touches, and no call
// closes it. The library drops it only when a later scan finds that device gone and some other
// device present. SoftRoCE's removal waits for every context, so deleting a host's only device
// would hang until this process ends.
//
// So each such context is watched, and once its device is gone its two descriptors are pointed at
// /dev/null. That frees the context in the kernel and leaves the library numbers that it can close.

const (
	watchInterval = time.Second
	// mark, stored as a descriptor's I/O signal, tells it from a later one with the same number.
	// The signal is never sent: that would take O_ASYNC.
	mark = int(unix.SIGURG)
)

// library is held across every call in which librdmacm may open or close a context.
var library struct {
	sync.Mutex
	contexts map[*C.struct_ibv_context]context // at most one for each device present
	timer    *time.Timer
}

type context struct {
	device    *C.struct_ibv_device // only compared: it may have been freed
	fds       [2]int
	sysfsPath string
	sysfsDir  os.FileInfo
}

func watchLocked(raw *C.struct_ibv_context) {
	if raw == nil {
		return
	}
	fds := [2]int{int(raw.cmd_fd), int(raw.async_fd)}
	if known := library.contexts[raw]; known.device == raw.device && known.fds == fds && marked(fds[0]) {
		return
	}
	path := C.GoString(&raw.device.dev_path[0])
	dir, _ := os.Stat(path) // nil if the device has gone already
	if _, err := os.Stat("/sys/class/infiniband_verbs"); err != nil {
		return // without sysfs, nothing shows a removal
	}
	for other, c := range library.contexts {
		if c.fds[0] == fds[0] || c.fds[0] == fds[1] || c.fds[1] == fds[0] || c.fds[1] == fds[1] {
			delete(library.contexts, other) // the library closed it, or the numbers would not be free
		}
	}
	for _, fd := range fds {
		_, _ = unix.FcntlInt(uintptr(fd), unix.F_SETSIG, mark) // an unmarked descriptor is left alone
	}
	if library.contexts == nil {
		library.contexts = map[*C.struct_ibv_context]context{}
		library.timer = time.AfterFunc(watchInterval, releaseRemovedDevices)
	}
	library.contexts[raw] = context{device: raw.device, fds: fds, sysfsPath: path, sysfsDir: dir}
	library.timer.Reset(watchInterval)
}

func releaseRemovedDevices() {
	library.Lock()
	defer library.Unlock()
	for raw, c := range library.contexts {
		if c.removed() && c.release() == nil {
			delete(library.contexts, raw)
		}
	}
	if len(library.contexts) > 0 {
		library.timer.Reset(time.Until(deadline.NextBeat(time.Now(), watchInterval)))
	}
}

func (c context) removed() bool {
	now, err := os.Stat(c.sysfsPath)
	return os.IsNotExist(err) || err == nil && !os.SameFile(now, c.sysfsDir)
}

func (c context) release() error {
	null, err := os.Open(os.DevNull)
	if err != nil {
		return err
	}
	defer func() { _ = null.Close() }()
	for _, fd := range c.fds {
		if !marked(fd) {
			continue
		}
		if err := unix.Dup3(int(null.Fd()), fd, unix.O_CLOEXEC); err != nil {
			return err
		}
	}
	return nil
}

func marked(fd int) bool {
	signal, err := unix.FcntlInt(uintptr(fd), unix.F_GETSIG, 0)
	return err == nil && signal == mark
}
