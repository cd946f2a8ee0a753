package config

import (
	"errors"
	"net/netip"
	"slices"
	"strings"
	"sync"

	"github.com/spf13/pflag"
)

// Source is a command line, and the file that it names.
type Source struct {
	flags     []*flagValue
	path      string
	hostAddrs func() ([]netip.Addr, error)

	mu    sync.Mutex
	piped []byte // the file's text, if it cannot be read a second time
}

// Bind adds --config and a flag for each setting to set.
func Bind(set *pflag.FlagSet) *Source {
	s := &Source{hostAddrs: interfaceAddrs}
	set.SortFlags = false
	set.Func("config", "TOML `FILE` whose keys are the names of these flags; flags win", func(path string) error {
		if s.path = path; path == "" {
			return errors.New("want the name of a file")
		}
		return nil
	})
	for i := range settings {
		s.bind(set, &settings[i])
	}
	for i := range deprecated {
		s.bind(set, &deprecated[i]).Hidden = true
	}
	return s
}

func (s *Source) bind(set *pflag.FlagSet, to *setting) *pflag.Flag {
	value := &flagValue{setting: to, at: origin{key: to.name}}
	s.flags = append(s.flags, value)
	flag := set.VarPF(value, to.name, "", to.usage())
	if to.arg == "" {
		flag.NoOptDefVal = "true"
	}
	return flag
}

// Path returns the name of the file, or "".
func (s *Source) Path() string { return s.path }

// Load reads the file afresh, lays the flags over it and checks the result. An error
// matches ErrInvalid unless the host is at fault. With ErrNoOwnEntry the Config is still
// returned, for reports; it must not be run.
func (s *Source) Load() (Config, error) {
	var fromFile []assignment
	if s.path != "" {
		text, err := s.read()
		if err != nil {
			return Config{}, err
		}
		if fromFile, err = parseFile(s.path, text); err != nil {
			return Config{}, err
		}
	}
	return s.build(fromFile)
}

func (s *Source) build(fromFile []assignment) (Config, error) {
	d := newDraft()
	for _, flag := range s.flags {
		if len(flag.texts) == 0 {
			continue
		}
		if err := d.assign(assignment(*flag)); err != nil {
			return Config{}, err
		}
	}
	overridden := newDraft() // a mistake in the file is reported even where a flag hides it
	for _, a := range fromFile {
		into := d
		if _, ok := d.origins[a.setting.name]; ok {
			into = overridden
		}
		if err := into.assign(a); err != nil {
			return Config{}, err
		}
	}
	if err := d.check(); err != nil {
		return Config{}, err
	}
	return d.place(s.hostAddrs)
}

// flagValue keeps a flag's text for Load, which parses flags and file alike.
type flagValue assignment

func (f *flagValue) Set(text string) error {
	f.texts = append(f.texts, given[string]{text, f.at})
	return nil
}

func (f *flagValue) String() string { return "" }

func (f *flagValue) Type() string {
	if f.setting.arg == "" {
		return "bool" // pflag then shows no argument
	}
	return f.setting.arg
}

// Choices returns the words that a flag takes, if it takes words.
func Choices(flag string) []string {
	if s := settingNamed(flag); s != nil {
		return slices.Clone(s.choices)
	}
	return nil
}

func settingNamed(name string) *setting {
	for _, known := range [][]setting{settings, deprecated} {
		for i := range known {
			if strings.EqualFold(known[i].name, name) {
				return &known[i]
			}
		}
	}
	return nil
}

func (s *setting) usage() string {
	var notes []string
	switch {
	case s.isList():
		notes = append(notes, "repeatable")
	case s.arg != "" && s.bounds != "":
		notes = append(notes, s.bounds)
	}
	switch text := s.defaultText(); {
	case s.arg == "" && text == "true":
		notes = append(notes, "on unless --"+s.name+"=false")
	case s.arg != "" && text != "":
		notes = append(notes, "default "+text)
	}
	if len(notes) == 0 {
		return s.help
	}
	return s.help + " (" + strings.Join(notes, "; ") + ")"
}
