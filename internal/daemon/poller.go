package daemon

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// poller rings a bell when descriptors that others own become readable. It is an epoll
// instance that Go's own poller waits on, so it takes no thread.
type poller struct {
	file *os.File
	done chan struct{}
}

func startPoller(fds []int, wake bell) (*poller, error) {
	epoll, err := newEpoll(fds)
	if err != nil {
		return nil, fmt.Errorf("wait for RDMA events: %w: check the limit on open files", err)
	}
	p := &poller{file: os.NewFile(uintptr(epoll), "epoll"), done: make(chan struct{})}
	raw, err := p.file.SyscallConn()
	if err != nil {
		return nil, errors.Join(err, p.file.Close())
	}
	go func() {
		defer close(p.done)
		events := make([]unix.EpollEvent, len(fds)+1)
		_ = raw.Read(func(epoll uintptr) bool { // it returns when the file is closed
			if n, _ := unix.EpollWait(int(epoll), events, 0); n != 0 {
				wake.ring()
			}
			return false
		})
	}()
	return p, nil
}

// newEpoll is edge-triggered, since requests are left unread while the backlog is full.
func newEpoll(fds []int) (int, error) {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return -1, err
	}
	err = unix.SetNonblock(epoll, true)
	for i := 0; i < len(fds) && err == nil; i++ {
		err = unix.EpollCtl(epoll, unix.EPOLL_CTL_ADD, fds[i], &unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLET})
	}
	if err != nil {
		_ = unix.Close(epoll) // the first error is the one to report
		return -1, err
	}
	return epoll, nil
}

func (p *poller) Close() error {
	err := p.file.Close()
	<-p.done
	return err
}
