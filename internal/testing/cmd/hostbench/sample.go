package main

import (
	"errors"
	"fmt"
	"os"
	"runtime/pprof"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// reading is one sample.
type reading struct {
	gigabits float64 // of payload, in a second
	cpu      float64 // seconds of the whole process for each gigabyte
}

// measure warms up and takes a sample. move returns how many bytes arrive in the given time.
func measure(move func(time.Duration) (int, error)) (reading, error) {
	if _, err := move(*length / 5); err != nil {
		return reading{}, err
	}
	began, used := time.Now(), cpuTime()
	bytes, err := move(*length)
	if err == nil && bytes == 0 {
		err = errors.New("nothing arrived: give a longer -time, and leave the machine idle")
	}
	gigabytes := float64(bytes) / 1e9
	return reading{8 * gigabytes / time.Since(began).Seconds(), (cpuTime() - used).Seconds() / gigabytes}, err
}

func cpuTime() time.Duration {
	var t unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &t) // every process has this clock
	return time.Duration(t.Nano())
}

// row is a line of the table.
type row struct {
	key, title string
	sample     func() (reading, error)
	baseline   *row
	readings   []reading
}

func sampleInRounds(rows []*row) error {
	for round := range *rounds {
		for turn := range rows {
			r := rows[(round+turn)%len(rows)] // none always goes first
			reading, err := r.sample()
			if err != nil {
				return fmt.Errorf("%s: %w", r.key, err)
			}
			r.readings = append(r.readings, reading)
			fmt.Fprintf(os.Stderr, "round %d: %-14s %.2f Gb/s\n", round+1, r.key, reading.gigabits)
		}
	}
	return nil
}

// saveProfile takes one more sample, which is not counted.
func (r *row) saveProfile(path string) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	if err = pprof.StartCPUProfile(file); err == nil {
		_, err = r.sample()
		pprof.StopCPUProfile()
	}
	return errors.Join(err, file.Close())
}

func (r *row) columns() (gigabits, cpu []float64) {
	for _, reading := range r.readings {
		gigabits, cpu = append(gigabits, reading.gigabits), append(cpu, reading.cpu)
	}
	return gigabits, cpu
}

func (r *row) print() {
	gigabits, cpu := r.columns()
	ratio := ""
	if r.baseline != nil {
		baseline, _ := r.baseline.columns()
		ratio = fmt.Sprintf("%.2f", median(gigabits)/median(baseline))
	}
	fmt.Printf("| %s | %.2f (%.2f to %.2f) | %.3f | %s |\n", r.title, median(gigabits), slices.Min(gigabits), slices.Max(gigabits), median(cpu), ratio)
}

func median(samples []float64) float64 {
	sorted := slices.Sorted(slices.Values(samples))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}
