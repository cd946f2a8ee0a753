package datapath

import "time"

const (
	// firstLimit lets one turn's reading out before anything has been measured.
	firstLimit = readBatchBytes
	// signalsPerWindow is how many completions a full window asks for. With one, the adapter would
	// run dry before we heard; each more is a wake-up.
	signalsPerWindow = 4

	// The margin is how long the adapter can go on without us. It starts at a slow wake-up and grows
	// each time that proves too little. Every sparse packet waits that long, hence the upper bound.
	minMargin, maxMargin = 250 * time.Microsecond, 30 * time.Millisecond
	// marginHold is how long a margin must have sufficed before it shrinks by an eighth.
	marginHold = 250 * time.Millisecond

	// roundTripLife is how long a measured round trip is believed. Measuring takes an empty queue,
	// which costs a busy link one round trip.
	roundTripLife = 2 * time.Second
)

// window limits the bytes that the adapter is given, since what waits there can be neither
// overtaken nor marked. The limit is one message more than completes within the horizon.
type window struct {
	bytes, limit int

	// The rate is measured over the time for which something was posted.
	progressAt  time.Time // the latest completion, or post to an empty queue
	sampleTime  time.Duration
	sampleBytes int

	margin   time.Duration
	marginAt time.Time // when it last changed

	roundTrip   time.Duration // the least since remeasuring
	remeasureAt time.Time
	draining    bool // nothing is added until the queue is empty
	remeasuring bool // the next sample replaces roundTrip

	// As things stood after the latest post.
	awaited bool // messages waited, so completions are collected promptly
	limited bool // they waited because of the limit
}

func newWindow() window { return window{limit: firstLimit, margin: minMargin} }

func (w *window) horizon() time.Duration { return max(2*w.roundTrip, w.margin) }

// stale reports whether the round trip is due to be measured again.
func (w *window) stale(now time.Time) bool { return !now.Before(w.remeasureAt) }

// open reports whether another message may be added. An urgent one may pass the limit a little.
func (w *window) open(urgent bool) bool {
	return !w.draining && (w.bytes < w.limit || urgent && w.bytes < w.limit+2*maxMessage)
}

// started notes a post to an empty queue.
func (w *window) started(now time.Time) {
	w.progressAt = now
	if w.stale(now) {
		w.remeasuring, w.remeasureAt = true, now.Add(roundTripLife)
	}
}

// settled notes whether messages are left waiting after a post.
func (w *window) settled(waiting bool) {
	w.awaited, w.limited = waiting, waiting && w.bytes >= w.limit
}

// withdrawn takes out so many bytes that will never complete.
func (w *window) withdrawn(bytes int) {
	w.bytes -= bytes
	w.draining = w.draining && w.bytes > 0
}

// completed takes out so many bytes, of which the last were posted at postedAt.
func (w *window) completed(now, postedAt time.Time, bytes int) {
	w.bytes -= bytes
	if took := now.Sub(postedAt); w.awaited && took > 0 && (w.remeasuring || took < w.roundTrip) {
		w.roundTrip, w.remeasuring = took, false
	}

	switch starved := w.bytes == 0 && w.limited && !w.draining; {
	case starved:
		w.margin, w.marginAt = min(w.horizon()*3/2, maxMargin), now
	case now.Sub(w.marginAt) >= marginHold:
		w.margin, w.marginAt = max(w.margin-w.margin/8, minMargin), now
	}
	w.draining = w.bytes > 0 && (w.draining || w.awaited && w.stale(now))

	w.sampleBytes += bytes
	w.sampleTime += now.Sub(w.progressAt)
	w.progressAt = now
	if horizon := w.horizon(); w.sampleTime >= horizon {
		needed := maxMessage + int(float64(w.sampleBytes)*float64(horizon)/float64(w.sampleTime))
		w.limit += (needed - w.limit) / 4
		w.sampleBytes, w.sampleTime = 0, 0
	}
}
