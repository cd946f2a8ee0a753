package config

import (
	"errors"
	"fmt"
)

// ErrInvalid is matched by every error that only a change of flags or file can cure.
var ErrInvalid = errors.New("invalid configuration")

type invalidError struct{ error }

func (invalidError) Is(target error) bool { return target == ErrInvalid }
func (e invalidError) Unwrap() error      { return e.error }

// Invalidf is fmt.Errorf for an error that matches ErrInvalid without quoting its text.
func Invalidf(format string, args ...any) error {
	return invalidError{fmt.Errorf(format, args...)}
}

// origin is where a value was given: a flag, or a line of the file.
type origin struct {
	file string // empty for a flag
	line int
	key  string
}

func (o origin) String() string {
	switch {
	case o.file == "":
		return "--" + o.key
	case o.key == "":
		return fmt.Sprintf("%s:%d", o.file, o.line)
	}
	return fmt.Sprintf("%s:%d: %s", o.file, o.line, o.key)
}

// place names the origin in the middle of a sentence about another one.
func (o origin) place() string {
	if o.file == "" {
		return "on the command line"
	}
	return fmt.Sprintf("on line %d", o.line)
}

func (o origin) errorf(format string, args ...any) error {
	return Invalidf("%v: %w", o, fmt.Errorf(format, args...))
}
