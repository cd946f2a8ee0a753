package uring

import (
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"
)

const (
	trialBytes  = 32 << 10 // fits a pipe
	trialRounds = 12
	// clearGain is the share of the plain calls' time that a Ring must stay below. Where the
	// two copies are alike, it only adds work.
	clearGain = 0.8
)

// CopiesFaster reports whether a Ring clearly beats read(2) and write(2) on this machine, by
// passing a block through a pipe both ways. Without a usable io_uring it does not.
func CopiesFaster() bool {
	plain, registered, err := trial()
	return err == nil && float64(registered) < clearGain*float64(plain)
}

// trial returns the shortest time of each way, which no interruption has lengthened.
func trial() (plain, registered time.Duration, err error) {
	block, err := unix.Mmap(-1, 0, trialBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return 0, 0, err
	}
	defer func() { err = errors.Join(err, unix.Munmap(block)) }()
	ring, err := New(block)
	if err != nil {
		return 0, 0, err
	}
	defer func() { err = errors.Join(err, ring.Close()) }()
	var pipe [2]int
	if err := unix.Pipe2(pipe[:], unix.O_CLOEXEC|unix.O_NONBLOCK); err != nil {
		return 0, 0, err
	}
	defer func() { err = errors.Join(err, unix.Close(pipe[0]), unix.Close(pipe[1])) }()

	plain, registered = time.Hour, time.Hour
	for range trialRounds {
		began := time.Now()
		_, _ = unix.Write(pipe[1], block) // what is read shows how it went
		readPlain, _ := unix.Read(pipe[0], block)
		between := time.Now()
		_, _ = ring.Write(pipe[1], block)
		readRegistered, _ := ring.Read(pipe[0], block)
		plain, registered = min(plain, between.Sub(began)), min(registered, time.Since(between))
		if readPlain != len(block) || readRegistered != len(block) {
			return 0, 0, fmt.Errorf("a pipe passed %d and %d of %d bytes", readPlain, readRegistered, len(block))
		}
	}
	return plain, registered, nil
}
