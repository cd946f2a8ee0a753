package tun

import (
	"errors"
	"fmt"
	"io/fs"
	"runtime"

	"github.com/vishvananda/netns"
)

// namespace is the network namespace that holds the interface. Descriptors opened
// inside it stay there, so only opening has to enter it.
type namespace struct {
	name   string // empty: the process's own
	handle netns.NsHandle
}

func openNamespace(name string) (namespace, error) {
	own := namespace{handle: netns.None()}
	if name == "" {
		return own, nil
	}
	handle, err := netns.GetFromName(name)
	if errors.Is(err, fs.ErrNotExist) {
		return own, fmt.Errorf("network namespace %q does not exist: create it with `ip netns add`", name)
	}
	if err != nil {
		return own, fmt.Errorf("open network namespace %q: %w: run as root, or leave out --netns", name, err)
	}
	return namespace{name, handle}, nil
}

// run calls f on a thread that is inside the namespace.
func (n namespace) run(f func() error) error {
	if n.name == "" {
		return f()
	}
	result := make(chan error)
	go func() { result <- n.runOnThisThread(f) }()
	return <-result
}

func (n namespace) runOnThisThread(f func() error) error {
	runtime.LockOSThread()
	home, err := netns.Get()
	if err != nil {
		runtime.UnlockOSThread()
		return fmt.Errorf("find our own network namespace: %w: mount /proc", err)
	}
	defer home.Close()
	if err := netns.Set(n.handle); err != nil {
		runtime.UnlockOSThread()
		return fmt.Errorf("enter network namespace %q: %w: --netns needs CAP_SYS_ADMIN and a name from `ip netns list`",
			n.name, err)
	}
	err = f()
	// A thread that cannot go home stays locked, and so ends with this goroutine.
	if netns.Set(home) == nil {
		runtime.UnlockOSThread()
	}
	return err
}

func (n *namespace) close() {
	if n.handle.IsOpen() {
		_ = n.handle.Close()
	}
}
