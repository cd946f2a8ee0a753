package main

import (
	"fmt"
	"slices"
	"strings"
)

// series is the samples of one kind of work in one set-up.
type series struct{ setup, work string }

// target bounds a row's ratio, or its figure if it has no baseline. Zero is no bound.
type target struct {
	AtLeast float64 `json:"at_least,omitempty"`
	AtMost  float64 `json:"at_most,omitempty"`
}

type row struct {
	key, title, unit  string
	subject, baseline series
	target            target
}

func againstLinux(key, title, unit string, t target) row {
	return row{key, title, unit, series{"ipoibd", key}, series{"linux", key}, t}
}

func inCrowd(key, title, unit string, t target) row {
	return row{key, title, unit, series{"crowd", key}, series{}, t}
}

var linuxTCP = series{"linux", "tcp"}

var noiseRow = row{"noise", "Noise: Linux against itself", "Mb/s",
	series{"linux-again", "tcp"}, linuxTCP, target{AtLeast: 1 - noiseLimit, AtMost: 1 + noiseLimit}}

var rows = []row{
	againstLinux("tcp", "One TCP stream, SRQ", "Mb/s", target{AtLeast: 1.05}),
	{"rings", "One TCP stream, rings", "Mb/s", series{"rings", "tcp"}, linuxTCP, target{AtLeast: 1.05}},
	againstLinux("streams", "Four TCP streams", "Mb/s", target{AtLeast: 1}),
	againstLinux("both-ways", "TCP in both directions", "Mb/s", target{AtLeast: 1}),
	againstLinux("mtu1500", "One TCP stream, MTU 1500", "Mb/s", target{AtLeast: 3}),
	againstLinux("udp", "64-byte UDP delivered", "packets/s", target{AtLeast: 2}),
	againstLinux("ping", "Ping, idle, every 20 ms", "ms", target{AtMost: 1.1}),
	againstLinux("ping-rare", "Ping, idle, every 1.2 s", "ms", target{AtMost: 1.1}),
	againstLinux("ping-loaded", "Ping beside a TCP stream", "ms", target{AtMost: 1.1}),
	{"to-linux", "One TCP stream, ipoibd to Linux", "Mb/s", series{"to-linux", "tcp"}, linuxTCP, target{AtLeast: 0.85}},
	{"frozen", "Beside a frozen peer, against alone", "Mb/s", series{"frozen", "beside"}, series{"frozen", "alone"}, target{AtLeast: 0.9}},
	{"crowd", "With 1,000 idle connections, against one", "Mb/s", series{"crowd", "beside"}, series{"crowd", "alone"}, target{AtLeast: 0.9}},
	{"raw", "ib_send_bw, 64 KiB, against Linux's TCP", "Mb/s", series{"raw", "send"}, linuxTCP, target{}},
	noiseRow,
	{"idle", "Idle CPU", "% of a core", series{"ipoibd", "idle"}, series{}, target{AtMost: 1}},
	inCrowd("idle-1000", "Idle CPU with 1,000 connections", "% of a core", target{}),
	inCrowd("memory-100", "Memory per inbound connection, at 100", "KiB", target{AtMost: 64}),
	inCrowd("memory-1000", "Memory per inbound connection, at 1,000", "KiB", target{AtMost: 64}),
	inCrowd("locked-1000", "Locked memory, at 1,000 connections", "MiB", target{AtMost: 128}),
	{"locked-growth", "Locked memory, at 1,000 against 100", "MiB", series{"crowd", "locked-1000"}, series{"crowd", "locked-100"}, target{AtMost: 1}},
}

func rowKeys() (keys []string) {
	for _, r := range rows {
		keys = append(keys, r.key)
	}
	return keys
}

func chooseRows(list string) ([]row, error) {
	keys := strings.Split(list, ",")
	if list == "all" {
		keys = rowKeys()
	}
	for _, key := range keys {
		if !slices.Contains(rowKeys(), key) {
			return nil, fmt.Errorf("there is no row %q: choose from %s", key, strings.Join(rowKeys(), " "))
		}
	}
	return slices.DeleteFunc(slices.Clone(rows), func(r row) bool { return !slices.Contains(keys, r.key) }), nil
}
