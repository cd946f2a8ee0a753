package main

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"os"
	"syscall"

	"ipoibd/datapath"
	"ipoibd/tun"
)

// queue is a datapath.Queue over a pair of sockets. A real program would pass the queues of a tun.Device.
type queue struct{ worker, host int }

var _ datapath.Queue = (*queue)(nil)

func newQueue() (*queue, error) {
	fds, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_DGRAM|syscall.SOCK_NONBLOCK|syscall.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socketpair", err)
	}
	return &queue{worker: fds[0], host: fds[1]}, nil
}

func (q *queue) Read(b []byte) (int, error)  { return syscall.Read(q.worker, b) }
func (q *queue) Write(b []byte) (int, error) { return syscall.Write(q.worker, b) }
func (q *queue) FD() int                     { return q.worker }

func (q *queue) close() error { return errors.Join(syscall.Close(q.worker), syscall.Close(q.host)) }

// inject gives the worker a packet to send, behind a virtio-net header that asks for no offload.
func (q *queue) inject(packet []byte) error {
	_, err := syscall.Write(q.host, append(make([]byte, tun.HeaderSize), packet...))
	return os.NewSyscallError("write", err)
}

// delivered returns a packet that the worker has received, or nil.
func (q *queue) delivered() []byte {
	b := make([]byte, tun.HeaderSize+1<<16)
	n, err := syscall.Read(q.host, b)
	if err != nil {
		return nil
	}
	return b[tun.HeaderSize:n]
}

// ipv4Packet returns a packet of an experimental protocol. It meets no IP stack, so it has no checksum.
func ipv4Packet(from, to netip.Addr, size uint16) []byte {
	const versionAndLength, ttl, protocol = 0x45, 64, 253
	packet := make([]byte, size)
	packet[0], packet[8], packet[9] = versionAndLength, ttl, protocol
	binary.BigEndian.PutUint16(packet[2:], size)
	copy(packet[12:], from.AsSlice())
	copy(packet[16:], to.AsSlice())
	for i := 20; i < len(packet); i++ {
		packet[i] = byte(i)
	}
	return packet
}
