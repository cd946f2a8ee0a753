// Package agent is the lab's end inside a guest. It runs commands and makes traffic on the host's behalf,
// so that a test needs one boot and few processes, both of which are slow under emulation.
package agent

import (
	"errors"
	"fmt"
	"net/rpc"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// Agent is the service that the host calls through net/rpc.
type Agent struct {
	processes table[*process]
	jobs      table[*job]
}

// ID names a process or a traffic job.
type ID int

// None is an absent argument or result.
type None bool

// Serve answers the host on the virtio serial port, after one byte that says so. It returns only on failure.
func Serve() error {
	port, err := openPort()
	if err != nil {
		return err
	}
	server := rpc.NewServer()
	if err := server.Register(new(Agent)); err != nil {
		return err
	}
	if _, err := port.Write([]byte{0}); err != nil {
		return err
	}
	server.ServeConn(port)
	return errors.New("the host hung up")
}

func openPort() (*os.File, error) {
	for range 1000 {
		if ports, _ := filepath.Glob("/dev/vport*"); len(ports) > 0 {
			return os.OpenFile(ports[0], os.O_RDWR, 0)
		}
		time.Sleep(10 * time.Millisecond)
	}
	return nil, errors.New("no virtio serial port")
}

// File is a file in the guest.
type File struct {
	Path     string
	Data     []byte
	HostPath string // if set, the content comes from this file of the host
}

// WriteFile creates or overwrites a file.
func (*Agent) WriteFile(f File, _ *None) error {
	if f.HostPath != "" {
		return copyFile("/host"+f.HostPath, f.Path)
	}
	if err := os.MkdirAll(filepath.Dir(f.Path), 0o755); err != nil {
		return err
	}
	return os.WriteFile(f.Path, f.Data, 0o644)
}

// ReadFile returns a file's content.
func (*Agent) ReadFile(path string, data *[]byte) (err error) {
	*data, err = os.ReadFile(path)
	return err
}

// KernelLog returns the kernel's messages since boot.
func (*Agent) KernelLog(_ None, log *string) error {
	buffer := make([]byte, 1<<20)
	n, err := unix.Klogctl(unix.SYSLOG_ACTION_READ_ALL, buffer)
	if err != nil {
		return err
	}
	*log = string(buffer[:n])
	return nil
}

// inNetns runs f in a named network namespace; the empty name is the first one.
func inNetns(name string, f func() error) error {
	if name == "" {
		return f()
	}
	result := make(chan error)
	go func() {
		runtime.LockOSThread() // never unlocked, so the thread ends with the goroutine
		ns, err := os.Open("/run/netns/" + name)
		if err != nil {
			result <- err
			return
		}
		defer ns.Close()
		if err = unix.Setns(int(ns.Fd()), unix.CLONE_NEWNET); err == nil {
			err = f()
		}
		result <- err
	}()
	return <-result
}

// Keeps the main thread, whose namespace is the process's, away from inNetns.
func init() {
	if filepath.Base(os.Args[0]) == filepath.Base(agentPath) {
		runtime.LockOSThread()
	}
}

type table[T any] struct {
	mu    sync.Mutex
	items []T
}

func (t *table[T]) add(item T) ID {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.items = append(t.items, item)
	return ID(len(t.items) - 1)
}

func (t *table[T]) get(id ID) (item T, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if id < 0 || int(id) >= len(t.items) {
		return item, fmt.Errorf("unknown ID %d", id)
	}
	return t.items[id], nil
}

func closedWithin(done <-chan struct{}, timeout time.Duration) bool {
	select {
	case <-done:
		return true
	default:
	}
	select {
	case <-done:
		return true
	case <-time.After(timeout):
		return false
	}
}
