"""Tests between ranking methods, and between estimators."""
